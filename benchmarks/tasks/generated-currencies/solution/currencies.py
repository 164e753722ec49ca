DECIMALS = {
    "EUR": 2,
    "JPY": 0,
    "KWD": 3,
    "USD": 2,
}
