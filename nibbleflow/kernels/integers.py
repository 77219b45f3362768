"""Integer arithmetic for tile and grid sizes."""


def ceil_div(value: int, divisor: int) -> int:
    """Divide, rounding up."""
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    """Round `value` up to a multiple of `multiple`."""
    return -(-value // multiple) * multiple


def next_power_of_2(value: int) -> int:
    """Return the smallest power of 2 that is at least `value`."""
    return 1 << (value - 1).bit_length()
