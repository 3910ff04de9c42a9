#include "common/settings.h"

#include <gtest/gtest.h>

#include "common/version.h"
#include "common/words.h"

namespace flashcomm {
namespace {

TEST(Words, AreReadAsPeopleTypeThem) {
  for (const char* text : {"on", " ON\r\n", "1", "True", "\xef\xbb\xbf\"yes\" ", "'On'\xc2\xa0"}) {
    EXPECT_EQ(clean_word(text), "on") << text;
  }
  EXPECT_EQ(clean_word("FALSE"), "off");
  EXPECT_EQ(clean_word(" \"\" "), "");
  EXPECT_EQ(clean_word("o n"), "o n");
}

TEST(Settings, TheFirstDifferenceIsNamed) {
  const Hello ours({{"build", "0.1.0+aa"}, {"A", "1"}}), newer({{"build", "0.1.0+bb"}, {"B", "2"}, {"A", "3"}});
  EXPECT_EQ(first_difference({ours, ours, ours}), "");
  EXPECT_EQ(first_difference({ours, ours, newer}), "build is '0.1.0+aa' on rank 0 but '0.1.0+bb' on rank 2");
}

TEST(Settings, ARankMayLackOne) {
  const Hello none(Settings{{"A", "1"}}), on({{"A", "1"}, {"B", "on"}}), off({{"A", "1"}, {"B", "off"}});
  EXPECT_EQ(first_difference({none, on, none}), "");
  EXPECT_EQ(first_difference({none, on, off}), "B is 'on' on rank 1 but 'off' on rank 2");
}

TEST(Settings, AnOddValueCannotHideTheNext) {
  const std::string odd = "x\nB=1\n" + std::string(5000, '=');
  EXPECT_EQ(first_difference({Hello({{"A", odd}, {"B", "1"}}), Hello({{"A", odd}, {"B", "2"}})}),
            "B is '1' on rank 0 but '2' on rank 1");
}

TEST(Settings, TheBuildNameHasAVersionAndADigest) {
  const std::string name = build_name();
  EXPECT_EQ(name.find('+'), name.size() - 9) << name;
  EXPECT_EQ(name.find_first_not_of("0123456789."), name.find('+')) << name;
}

}  // namespace
}  // namespace flashcomm
