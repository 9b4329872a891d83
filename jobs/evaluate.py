"""Score a model. Takes the options of `cvgl evaluate`.

ray job submit -- python jobs/evaluate.py --model /data/runs/a --data /data/CVUSA
"""

from cvgl_ray.cli import evaluate_job

if __name__ == "__main__":
    evaluate_job()
