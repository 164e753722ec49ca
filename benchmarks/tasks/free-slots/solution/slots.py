def free(busy, start, end, shortest=1):
    if any(last < first for first, last in [*busy, (start, end)]):
        raise ValueError("an interval ends before it starts")
    gaps = []
    for first, last in sorted(busy):
        if first < last:
            gaps.append((start, min(first, end)))
            start = max(start, last)
    return [(a, b) for a, b in [*gaps, (start, end)] if b - a >= max(shortest, 1)]
