class Basket:
    def __init__(self, catalogue):
        self._catalogue, self._products, self._totals = catalogue, [], {}

    def add(self, product):
        self._products.append(product)

    def total(self):
        key = self._catalogue.edition, len(self._products)
        if key not in self._totals:
            self._totals = {key: sum(map(self._catalogue.price, self._products))}
        return self._totals[key]
