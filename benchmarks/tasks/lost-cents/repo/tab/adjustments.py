def refund(balances, cents, people):
    for person in people:
        balances[person] = balances.get(person, 0) - round(cents / len(people))


def forgive(balances, person):
    balances[person] = 0
