# The gpudio command: unit and snapshot tests, tests on the stand-in driver, and its verdicts in the lab.

HOST_SUITES += test-tool
LAB_SUITES += test-tool-lab
.PHONY: test-tool test-tool-lab test-tool-stacks

test-tool: all standin
	$(CARGO) test -q -p gpudio-tools
	$(TOOLS)/pytest -q tests/tool/test_command.py

test-tool-lab: lab-products
	$(TOOLS)/pytest -qs tests/tool/test_lab.py

# Every storage stack of the lab, where test-tool-lab takes a few.
test-tool-stacks: lab-products
	TOOL_STACKS=all $(TOOLS)/pytest -qs tests/tool/test_lab.py -k switch
