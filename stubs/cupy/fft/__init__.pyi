from typing import Any

# A module in CuPy 13 and an object in 14. Both have get_plan_cache().
config: Any
