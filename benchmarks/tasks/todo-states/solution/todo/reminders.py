def reminder(todos):
    left = [todo.title for todo in todos if todo.state != "done"]
    return f"Still to do: {', '.join(left)}" if left else ""
