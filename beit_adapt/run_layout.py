"""The names in a run's folder that other commands look for."""

SETTINGS_FILE = "config.yaml"
RUN_RECORD_FILE = ".started-with.yaml"  # users edit the settings file, so that cannot be what is compared
RESULTS_FILE = "results.json"
REPORT_FILE = "report.html"
MODEL_FOLDER = "model"
STATES_FOLDER = "state"
