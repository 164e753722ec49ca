from shop.basket import Basket
from shop.catalogue import Catalogue


def test_total():
    basket = Basket(Catalogue({"tea": 250}))
    basket.add("tea")
    basket.add("tea")
    assert basket.total() == 500
