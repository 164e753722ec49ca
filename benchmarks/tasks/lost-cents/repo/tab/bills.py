def shares(cents, people):
    return {person: cents // len(people) for person in people}


def charge(balances, cents, people):
    for person, share in shares(cents, people).items():
        balances[person] = balances.get(person, 0) + share
