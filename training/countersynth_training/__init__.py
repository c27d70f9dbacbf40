"""Train and evaluate CounterSynth models, with no GUI."""
