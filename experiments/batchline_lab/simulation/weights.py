from batchline_lab.simulation.expected_error import quantised_checkpoint_note as on_quantised_checkpoint  # MOVED
