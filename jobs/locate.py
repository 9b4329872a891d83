"""Say where photos were taken. Takes the options of `cvgl locate`.

ray job submit -- python jobs/locate.py /data/flight --index /data/site --out /data/fixes.csv
"""

from cvgl_ray.cli import locate_job

if __name__ == "__main__":
    locate_job()
