from rollscope.cli import main

main(prog_name="rollscope")
