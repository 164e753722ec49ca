import pytest
from shop.basket import Basket
from shop.catalogue import Catalogue


def test_a_basket_follows_the_prices():
    catalogue = Catalogue({"tea": 250})
    basket = Basket(catalogue)
    basket.add("tea")
    totals = [basket.total()]
    for percent in (10, 15, 100, 0):
        catalogue.discount("tea", percent)
        totals.append(basket.total())
    assert totals == [250, 225, 213, 0, 250]


def test_a_discount_outlasts_a_new_price():
    catalogue = Catalogue({"tea": 250})
    catalogue.discount("tea", 30)
    catalogue.set_price("tea", 45)
    assert catalogue.price("tea") == 32


def test_refused():
    catalogue = Catalogue({"tea": 250})
    with pytest.raises(ValueError):
        catalogue.discount("tea", 101)
    with pytest.raises(KeyError):
        catalogue.discount("jam", 10)
    catalogue.set_price("jam", 100)
    assert (catalogue.price("tea"), catalogue.price("jam")) == (250, 100)
