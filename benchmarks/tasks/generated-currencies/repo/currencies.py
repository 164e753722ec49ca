DECIMALS = {
    "EUR": 2,
    "USD": 2,
}
