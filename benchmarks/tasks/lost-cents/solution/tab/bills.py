def shares(cents, people):
    if not people:
        raise ValueError("there is nobody to share among")
    each, odd = divmod(cents, len(people))
    return {person: each + (place < odd) for place, person in enumerate(people)}


def charge(balances, cents, people):
    for person, share in shares(cents, people).items():
        balances[person] = balances.get(person, 0) + share
