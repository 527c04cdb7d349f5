"""Made-up sentence pairs, and files that hold them."""

PAIRS = [("Hello, world", "Hallo Welt"), ("Bye", "Tschüss")]
ROWS = "Hello, world\tHallo Welt\nBye\tTschüss\n"


def tmx(*units, head='<?xml version="1.0"?>'):
    """Each unit is a list of (language, XML). Unit N is in line N + 2."""
    variant = '<tuv xml:lang="{}"><seg>{}</seg></tuv>'.format
    body = "".join(f"<tu>{''.join(variant(*item) for item in unit)}</tu>\n" for unit in units)
    return f"{head}\n<tmx><header/><body>\n{body}</body></tmx>\n"


def sentence(rng):
    bits = [
        '"',
        '""',
        ",",
        ";",
        " ",
        "\u00a0",
        "\u2028",
        "\x85",
        "\\",
        "<&>",
        "ü",
        "語",
        "🙂",
        "word",
    ]
    start, end = (rng.choice(['"', "word", "語"]) for _ in range(2))
    return f"{start}{''.join(rng.choices(bits, k=rng.randint(0, 6)))}x{end}"
