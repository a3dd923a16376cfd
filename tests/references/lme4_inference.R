source("common.R")
suppressMessages(library(lme4))

sleep <- read_table("sleepstudy")
control <- lmerControl("bobyqa", optCtrl = list(rhoend = 1e-10))
fits <- lapply(c("(1 | Subject)", "(Days || Subject)", "(Days | Subject)"), function(bar) {
  lmer(as.formula(paste("Reaction ~ Days +", bar)), sleep, REML = FALSE, control = control)
})
limits <- confint(fits[[3]], quiet = TRUE, signames = FALSE)
rows <- c(
  "(Intercept)", "Days", "sd_(Intercept)|Subject", "sd_Days|Subject",
  "cor_Days.(Intercept)|Subject", "sigma"
)

write_cases(
  "lme4_inference", "lme4", "Likelihood ratios and profile limits on sleepstudy, by ML.",
  list(
    likelihood_ratios = 2 * diff(sapply(fits, logLik)),
    profile_limits = sapply(rows, function(row) limits[row, ], simplify = FALSE)
  )
)
