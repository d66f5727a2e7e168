"""Files of earlier formats, as today's. These are conversions of data, and hold no behaviour."""
