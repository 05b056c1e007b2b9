// fp32 kernels for any shape, so one build serves every model. Each takes the team, and its job as 8-byte fields.
#include "attention.h"
#include "convolution.h"
#include "digest.h"
#include "linear.h"
#include "norms.h"
#include "tokens.h"
