"""Pure functions of events: state folds, scheduling decisions and read models. No I/O."""
