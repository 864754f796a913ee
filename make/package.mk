.PHONY: check-wheel

# Builds the wheel and tries it as a user would, outside the checkout. torch is installed only
# half way through, because everything but the ranks must run without it.
check-wheel: $(READY)
	TORCH='$(TORCH)' $(BIN)/python tests/cli/check_wheel.py
