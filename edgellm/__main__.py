from edgellm.cli import main

main(prog_name="edgellm")
