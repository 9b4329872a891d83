description: PPLR adapted to VIGOR, untuned; no paper has this row
extends: [_pplr, _vigor]
