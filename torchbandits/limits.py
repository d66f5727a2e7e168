"""The largest inputs that the library accepts. `docs/formats.md` lists them for users."""

MAX_ROWS = 5_000_000
MAX_COLUMNS = 10_000
MAX_ARMS = 10_000
MAX_MAPS = 200_000
MAX_TEXT_CHARACTERS = 1_000_000
MAX_IMAGE_PIXELS = 64_000_000
