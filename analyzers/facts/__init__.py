"""What readers hand to the rules: what the evidence says, and what could not be read. Nothing here is a judgement."""
