"""Train retrieval, the token reranker and LocFusion. Takes the options of `cvgl train`; without any, it trains on
views simulated from the generated example's map.

ray job submit -- python jobs/train_uav.py --data /data/GTA-UAV-LR --out /data/runs/a
"""

from cvgl_ray.cli import train_job

if __name__ == "__main__":
    train_job("uav")
