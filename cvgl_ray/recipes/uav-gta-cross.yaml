description: The LocFusion paper on GTA-UAV, cross area (Table 4)
extends: _uav
