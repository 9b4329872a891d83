description: STEAM's Table 3, which adds its parts one by one, for the paper's recipes
rows:
  "I: backbone": &first
    model.head: average
    self_train.selector.neighbors: 1
    self_train.selector.repository: false
  "II: SAFA": {<<: *first, model.head: safa, model.shared_head: false}
  "III: SSA": {<<: *first, model.head: ssa, model.shared_head: false}
  "IV: shared SSA": {self_train.selector.neighbors: 1, self_train.selector.repository: false}
  "V: with BTSM": {self_train.selector.repository: false}
  "VI: with AdPu-U": {self_train.selector.max_age: null}
  "VII: with AdPu-R": {}
