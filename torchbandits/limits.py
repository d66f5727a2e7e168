"""The largest inputs that the library accepts. `docs/formats.md` lists them for users."""

MAX_ROWS = 5_000_000
MAX_COLUMNS = 10_000
MAX_CELLS = 200_000_000
MAX_TABLE_CHARACTERS = 2_000_000_000
MAX_LINE_CHARACTERS = 4_000_000
MAX_ARMS = 10_000
MAX_ITEMS = 1_000_000  # arms that have features
MAX_MAPS = 200_000
MAX_TEXT_CHARACTERS = 1_000_000
MAX_IMAGE_PIXELS = 64_000_000
MAX_IMAGE_RATIO = 200
LARGEST_REWARD = 1e15  # its square is still finite in float32


def require_within(limit: int, count: int, subject: str, unit: str) -> None:
    """Refuse with a line such as "clicks.csv has more than 10,000 columns"."""
    if count > limit:
        raise ValueError(f"{subject} has more than {limit:,} {unit}, which is the limit")
