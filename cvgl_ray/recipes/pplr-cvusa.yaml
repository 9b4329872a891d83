description: PPLR on CVUSA, without labels (the paper's Table 3)
extends: [_pplr, _cvusa]
