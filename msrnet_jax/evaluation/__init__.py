"""Evaluation of models and of saved predictions on datasets, and the report of the results.

Each layer imports only from those before it:

1. `config_names`, `methods`, `inputs`, `model`, `throughput`, `paper` and `scored_run`: argument parsing, measurement
   and plain records.
2. `report`: the HTML report, its tables and its figures.
3. `results`: the result rows, and the writer of the JSON file and the report.
4. `evaluate` and `score`: the public entry points.
"""
