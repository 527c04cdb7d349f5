"""How the task decodes, in fairseq's commands and Python interface as well as in ours."""
