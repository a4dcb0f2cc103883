"""Running a model on questions, and measuring its traces."""
