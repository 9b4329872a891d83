description: PPLR on CVACT, without labels (the paper's Table 3)
extends: [_pplr, _cvact]
