"""Build an index, resume it, or add to it. Takes the options of `cvgl index`.

ray job submit -- python jobs/build_index.py --model /data/runs/a --references /data/map.tif --out /data/site
"""

from cvgl_ray.cli import index_job

if __name__ == "__main__":
    index_job()
