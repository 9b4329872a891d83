"""Train with PPLR. Takes the options of `cvgl train`; without any, it trains on the generated example.

ray job submit -- python jobs/train_pplr.py --queries /data/photos --references /data/tiles --out /data/runs/a
"""

from cvgl_ray.cli import train_job

if __name__ == "__main__":
    train_job("pplr")
