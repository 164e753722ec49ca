class Catalogue:
    def __init__(self, prices):
        self._prices, self._discounts = dict(prices), {}
        self.edition = 0

    def price(self, product):
        return int((self._prices[product] * (100 - self._discounts.get(product, 0)) + 50) // 100)

    def set_price(self, product, cents):
        self._prices[product] = cents
        self.edition += 1

    def discount(self, product, percent):
        if not 0 <= percent <= 100:
            raise ValueError("a discount is from 0 to 100 percent")
        if product not in self._prices:
            raise KeyError(product)
        self._discounts[product] = percent
        self.edition += 1
