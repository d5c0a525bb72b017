"""The coordinator's part in I-EPOS: laying out trees, green schedules, and the files of a solve."""
