class Catalogue:
    def __init__(self, prices):
        self._prices = dict(prices)
        self.edition = 0

    def price(self, product):
        return self._prices[product]

    def set_price(self, product, cents):
        self._prices[product] = cents
        self.edition += 1
