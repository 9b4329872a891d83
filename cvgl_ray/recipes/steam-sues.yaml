description: STEAM on one height of SUES-200, without labels (the paper's Table 2)
extends: steam-university
