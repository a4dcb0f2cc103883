"""Where questions come from."""

from rtwi_train.data.sources import (
    BUILT_IN,
    ORIGIN_FILE,
    DataSource,
    Origin,
    is_published_flaw,
    load_questions,
    read_source,
)

__all__ = ["BUILT_IN", "ORIGIN_FILE", "DataSource", "Origin", "is_published_flaw", "load_questions", "read_source"]
