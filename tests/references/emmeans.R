# Marginal means by emmeans, and tests of terms by lmerTest and car.
source("common.R")
suppressMessages(library(emmeans))
emm_options(lmer.df = "satterthwaite", msg.interaction = FALSE)

linear <- function(data, formula) {
  control <- lme4::lmerControl(optCtrl = list(xtol_abs = 1e-12, ftol_abs = 1e-14, xtol_rel = 1e-12))
  call <- list(as.formula(formula), read_table(data), control = control)
  list(data = data, formula = formula, fit = suppressMessages(do.call(lmerTest::lmer, call)))
}

curved <- function(data, formula, family, label, zero = "~ 0") {
  call <- list(as.formula(formula), read_table(data), family, as.formula(zero))
  fit <- do.call(glmmTMB::glmmTMB, c(call, control = list(polished_control())))
  list(data = data, formula = formula, family = label, zero_inflation = zero, fit = fit)
}

ordinal <- function(data, formula) {
  table <- transform(read_table(data), rating = ordered(rating), judge = factor(judge))
  control <- ordinal::clmm.control(gradTol = 1e-6)
  fit <- do.call(ordinal::clmm, list(as.formula(formula), table, control = control))
  list(data = data, formula = formula, family = "ordinal", fit = fit)
}

numbers <- function(found) {
  table <- summary(found, infer = TRUE)
  columns <- c(attr(table, "estName"), "SE", "df", attr(table, "clNames"), "p.value")
  values <- lapply(table[columns], function(column) I(replace(column, is.infinite(column), -1)))
  setNames(values, c("estimate", "std_err", "df", "ci_lower", "ci_upper", "pvalue"))
}

# emmeans lists pairs by the later level first, and these are put in order of the earlier.
later_less_earlier <- function(levs, ...) {
  weights <- -emmeans:::pairwise.emmc(levs)
  attributes(weights) <- attributes(emmeans:::pairwise.emmc(levs))
  weights
}

means_case <- function(case, variables, by = NULL, at = list(), which = "response", ...) {
  means <- suppressMessages(emmeans(case$fit, variables, by = by, at = at, ...))
  if (which == "response") means <- update(means, type = "response")
  set.seed(1)
  pairs <- contrast(means, later_less_earlier)
  c(case[names(case) != "fit"], list(
    variables = I(variables), by = I(as.character(by)), at = lapply(at, I), which = which,
    means = numbers(means), pairs = numbers(pairs), holm = numbers(update(pairs, adjust = "holm")),
    control = if (!anyNA(predict(means))) numbers(contrast(means, "trt.vs.ctrl", adjust = "mvt")),
    differences = numbers(contrast(regrid(means), later_less_earlier))
  ))
}

anova_case <- function(model) {
  table <- function(type) {
    if (!is.null(model$family)) {
      found <- car::Anova(model$fit, type = 2)
      return(list(term = I(rownames(found)), F = I(found$Chisq / found$Df), df_num = I(found$Df)))
    }
    found <- suppressMessages(anova(model$fit, type = type))
    values <- setNames(found[c(5, 3, 4, 6)], c("F", "df_num", "df_den", "pvalue"))
    c(list(term = I(rownames(found))), lapply(values, I))
  }
  types <- if (is.null(model$family)) c("2", "3") else "2"
  c(model[names(model) != "fit"], list(types = sapply(types, table, simplify = FALSE)))
}

blues <- linear("blues", "bdi ~ pre + drug + treatment * visit + (1 | id)")
slopes <- linear("blues", "bdi ~ pre * drug + treatment * length * month + (1 | id)")
pups <- linear("pups", "weight ~ Treatment * sex + Lsize + (1 | Litter)")
logged <- linear("pups", "log(weight) ~ Treatment + sex + poly(Lsize, 2) + (1 | Litter)")
oats <- linear("gappy_oats", "crop ~ Variety * factor(nitro) + (1 | Block / Variety)")
scores <- linear("arthritis", "y ~ trt * factor(time) * factor(sex) + age + (1 | id)")
binary <- linear("arthritis", "y ~ trt + sex + baseline + (1 | id)")
herds <- curved(
  "cbpp", "cbind(incidence, size - incidence) ~ factor(period) + (1 | herd)", binomial, "binomial"
)
counts <- curved(
  "epil", "y ~ trt * factor(period) + offset(log(base)) + (1 | subject)", poisson, "poisson"
)
zeros <- curved("biochemists", "art ~ fem * mar + ment", poisson, "poisson", "~ fem + ment")
wine <- ordinal("wine", "rating ~ temp * contact + (1 | judge)")

write_cases(
  "emmeans", c("emmeans", "lmerTest", "car", "glmmTMB", "ordinal"),
  paste(
    "Linear models by REML with Satterthwaite's df, and the others by Laplace's method. Infinite",
    "df are -1. Dunnett's adjustment is 'mvt'. Under a link, pairs are ratios or odds ratios."
  ),
  list(
    means = list(
      blues = means_case(blues, "treatment", "visit"),
      blues_visits = means_case(blues, "visit", at = list(pre = 30)),
      slopes = means_case(slopes, "month", "treatment", list(month = c(2, 5, 8))),
      pups = means_case(pups, c("Treatment", "sex")),
      logged = means_case(logged, "Treatment"),
      oats = means_case(oats, "nitro", "Variety"),
      oats_averaged = means_case(oats, "nitro"),
      binary = means_case(binary, "trt"),
      herds = means_case(herds, "period"),
      counts = means_case(counts, "period", "trt"),
      rates = means_case(counts, "trt", at = list(base = 1)),
      zeros = means_case(zeros, "fem", component = "response"),
      latent = means_case(wine, "temp", "contact", which = "linear"),
      levels = means_case(wine, "temp", "rating", mode = "prob")
    ),
    anova = lapply(
      list(
        blues = blues, slopes = slopes, pups = pups, logged = logged, oats = oats, scores = scores,
        counts = counts, zeros = zeros
      ),
      anova_case
    )
  )
)
