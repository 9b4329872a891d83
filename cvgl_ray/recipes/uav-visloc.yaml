description: The LocFusion paper on UAV-VisLoc, same or cross area (Tables 11 and 12)
extends: _uav
