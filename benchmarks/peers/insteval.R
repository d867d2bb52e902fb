suppressMessages(library(lme4))
fit <- lmer(y ~ service + (1 | s) + (1 | d) + (1 | dept), InstEval, REML = FALSE)
print(summary(fit))
cat(sprintf("maximum %.6f\n", logLik(fit)))
