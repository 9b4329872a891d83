description: The LocFusion paper on GTA-UAV, same area (Table 3)
extends: _uav
stages:
  retrieval:
    augment:
      reference: {quarter_turn: 0}
