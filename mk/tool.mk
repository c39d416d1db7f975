# The gpudio command: unit and snapshot tests, tests on the stand-in driver, and its verdicts in the lab.

HOST_SUITES += test-tool
LAB_SUITES += test-tool-lab
.PHONY: test-tool test-tool-lab test-tool-all

## test the gpudio command on the stand-in CUDA driver
test-tool: all standin
	$(CARGO) test -q -p gpudio-tools
	$(TOOLS)/pytest -q tests/tool --ignore tests/tool/test_lab.py

test-tool-lab: lab-products
	$(TOOLS)/pytest -qs tests/tool/test_lab.py

# Every topology and every storage stack of the lab, where test-tool-lab takes a few.
test-tool-all: lab-products
	TOOL_ALL=1 $(TOOLS)/pytest -qs tests/tool/test_lab.py
