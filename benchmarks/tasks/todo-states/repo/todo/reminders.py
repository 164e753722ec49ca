def reminder(todos):
    left = [todo.title for todo in todos if not getattr(todo, "done", False)]
    return f"Still to do: {', '.join(left)}" if left else ""
