from tab.bills import shares


def refund(balances, cents, people):
    for person, share in shares(cents, people).items():
        balances[person] = balances.get(person, 0) - share


def forgive(balances, person):
    balances[person] = 0
