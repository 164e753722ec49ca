"""Computes the cost of a call from a model's entry in litellm's price table."""

import re
from typing import Any

from shipfold.events.limits import MAX_SEARCH_QUERIES, SEARCH_RESULT_TOKENS
from shipfold.events.value_objects import Spend

type PriceEntry = dict[str, Any]

_INPUT_PRICE_KEY = re.compile(r"(?:input_cost_per_token|cache_creation_input_token_cost)(?:_above_(\d+)k_tokens)?")
_OUTPUT_PRICE_KEY = re.compile(r"output_cost_per_(?:reasoning_)?token(?:_above_(\d+)k_tokens)?")


def build_price_entry(usd_per_million_tokens: tuple[float, float]) -> PriceEntry:
    """Return a price table entry for a pair of input and output prices."""
    input_price, output_price = usd_per_million_tokens
    return {"input_cost_per_token": input_price / 1e6, "output_cost_per_token": output_price / 1e6}


def estimate_max_cost(
    prices: PriceEntry, input_tokens: int, output_tokens: int, *, is_web_search: bool = False
) -> Spend:
    """Return the cost of one call at the highest applicable prices, assuming no cache hits."""
    search_usd = 0.0
    if is_web_search:
        input_tokens += SEARCH_RESULT_TOKENS
        query_prices = prices.get("search_context_cost_per_query") or {}
        search_usd = MAX_SEARCH_QUERIES * max(query_prices.values(), default=0)
    input_usd = input_tokens * _find_max_price(prices, _INPUT_PRICE_KEY, input_tokens)
    output_usd = output_tokens * _find_max_price(prices, _OUTPUT_PRICE_KEY, input_tokens)
    return Spend(
        input_usd + output_usd + search_usd,
        input_tokens,
        output_tokens,
        call_count=1,
        unpriced_call_count=0 if "output_cost_per_token" in prices else 1,
    )


def _find_max_price(prices: PriceEntry, key_pattern: re.Pattern[str], input_tokens: int) -> float:
    """Return the highest price whose key matches `key_pattern` and whose tier `input_tokens` reaches.

    Some models charge more for every token once the prompt exceeds a threshold.
    """
    max_price = 0.0
    for key, price in prices.items():
        match = key_pattern.fullmatch(key)
        if match and input_tokens >= int(match[1] or 0) * 1000:
            max_price = max(max_price, price or 0)
    return max_price
