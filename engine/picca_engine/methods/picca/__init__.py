"""PI-CCA: `picca`, the default, and `picca-paper`, as published."""
