"""Everything that imports Ray or MLflow."""
