"""All policy: blocks, limits, ordering and the books. Nothing here knows which back end it serves."""
